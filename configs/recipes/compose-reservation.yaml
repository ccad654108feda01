# IMAGE=my-image docker compose up
services:
  train:
    image: ${IMAGE}
    command: nvidia-smi -L
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 2, capabilities: [gpu]}

# IMAGE=my-image GPUS=0,1 docker compose up
services:
  train:
    image: ${IMAGE}
    runtime: gpuexec
    environment:
      NVIDIA_VISIBLE_DEVICES: ${GPUS:-0}
    command: nvidia-smi -L

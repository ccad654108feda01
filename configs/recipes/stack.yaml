# IMAGE=my-image docker stack deploy -c stack.yaml gpu
# It names no device and no driver version, so it fits every node and outlives an upgrade.
version: "3.8"
services:
  serve:
    image: ${IMAGE}
    command: sh -c "nvidia-smi -L && exec sleep 86400"
    init: true
    deploy:
      resources:
        reservations:
          generic_resources:
            - discrete_resource_spec: {kind: gpu, value: 1}

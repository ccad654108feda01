# A server, a client and a finalizer in one container. The same file serves `gpuexec run` and `gpuexec submit`.
name: service
image: busybox:glibc
gpus: 1
ports: [http]
processes:
  - name: prepare
    command: nvidia-smi -L > gpus
  - name: server
    command: httpd -f -p 127.0.0.1:{{ports.http}}
    ephemeral: true      # the task does not wait for it
  - name: client
    command: wget -qO- http://127.0.0.1:$PORT_HTTP/gpus
    max_failures: 20     # until the server is up
    min_duration: 200ms
  - name: tidy
    command: echo done
    final: true
order: [[prepare, server], [prepare, client]]
health_check: {port: http, grace: 30s}
deadline: 5m

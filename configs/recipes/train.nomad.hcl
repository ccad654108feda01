# nomad job run -var image=my-image train.nomad.hcl
variable "image" {
  type = string
}

job "train" {
  constraint {
    attribute = "${meta.gpuexec}"
    value     = "true"
  }

  group "train" {
    task "train" {
      driver = "raw_exec"

      config {
        command = "gpuexec"
        args = [
          "run", "--image", var.image, "--gpus", "1", "--wait", "1h", "--kill-grace", "10s",
          "-v", "${NOMAD_ALLOC_DIR}/data:/data",
          "--", "sh", "-c", "nvidia-smi -L && exec sleep 86400",
        ]
      }

      # Longer than --kill-grace, so that gpuexec ends the task and not Nomad.
      kill_signal  = "SIGTERM"
      kill_timeout = "20s"

      resources {
        cpu    = 100
        memory = 256
        # With Nomad's NVIDIA device plugin, add this, and change --gpus to all:
        # device "nvidia/gpu" { count = 1 }
      }
    }
  }
}

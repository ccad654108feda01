# Add this to the agent's config on each GPU host.
plugin "raw_exec" {
  config {
    enabled = true
  }
}

client {
  meta {
    gpuexec = "true"
  }
}

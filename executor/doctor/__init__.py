"""`gpuexec doctor`: checks a host and an image, and gives each finding its remedy."""

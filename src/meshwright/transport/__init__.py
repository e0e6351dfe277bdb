"""Running commands and copying files on another machine, through `ssh` or `kubectl exec`."""

"""Kubernetes, on plain Indexed Jobs.

On the user's machine, `backend` sends what `manifests` renders, `states` reads the cluster's
answers, and `volume` copies files. In the cluster, each pod runs `pod`, and the driver starts the
agents with `launcher`. Pods need no access to the API: they talk through the files of `roster`.
"""

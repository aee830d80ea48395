"""`compute.target: gke` holds a slice through a Kubernetes Job."""

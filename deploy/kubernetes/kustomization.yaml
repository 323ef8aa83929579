# In this folder:  coord keys keys && kubectl apply -k .
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - workers.yaml
  - job.yaml
# Where you have pushed the image.
images:
  - name: coord
    newName: coord
    newTag: 0.1.0
# Two Secrets, so that a worker never sees the coordinator's key.
secretGenerator:
  - name: coord-worker-keys
    files: [keys/worker/ca.pem, keys/worker/worker.pem, keys/worker/worker.key]
  - name: coord-coordinator-keys
    files: [keys/coordinator/ca.pem, keys/coordinator/coordinator.pem, keys/coordinator/coordinator.key]

# Headless: its name has the address of every worker that is ready.
apiVersion: v1
kind: Service
metadata:
  name: coord-worker
spec:
  clusterIP: None
  selector:
    app.kubernetes.io/name: coord-worker
  ports:
    - {name: grpc, port: 7070}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: coord-worker
spec:
  serviceName: coord-worker
  replicas: 2
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app.kubernetes.io/name: coord-worker
  template:
    metadata:
      labels:
        app.kubernetes.io/name: coord-worker
    spec:
      # The ranks leave between two steps, and may have to save first.
      terminationGracePeriodSeconds: 1200
      automountServiceAccountToken: false
      # Gives the pod a first process that reaps what `coord run` programs leave behind.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 7070
        runAsGroup: 7070
        fsGroup: 7070
        seccompProfile: {type: RuntimeDefault}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
      containers:
        - name: worker
          image: coord
          command:
            - coord-worker
            - --listen=0.0.0.0:7070
            - --health_listen=0.0.0.0:7071
            - --state_dir=/var/lib/coord
            - --keys=/keys
          ports:
            - {name: grpc, containerPort: 7070}
            - {name: health, containerPort: 7071}
          # Ask for all of a node's GPUs: those in different pods cannot use NVLink.
          resources:
            requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
            limits: {nvidia.com/gpu: 1}
          readinessProbe:
            grpc: {port: 7071}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            grpc: {port: 7071}
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 6
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: state, mountPath: /var/lib/coord}
            - {name: shared-memory, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: keys
          secret: {secretName: coord-worker-keys, defaultMode: 288} # 0440
        - name: state
          emptyDir: {}
        - name: shared-memory
          emptyDir: {medium: Memory}
        - name: tmp
          emptyDir: {}

# The text goes in corpus/ on this volume, and the job's folder appears in out/.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: coord-job
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 200Gi}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: coord-launch
spec:
  # A new pod takes over the ranks, or resumes from the newest checkpoint.
  backoffLimit: 20
  podReplacementPolicy: Failed
  # The first rule that fits decides. Any other failure counts towards backoffLimit.
  podFailurePolicy:
    rules:
      # A drain, a pre-emption, or a node that is lost or short of resources.
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      # The launch was told to end, as when its pod is deleted, which sets no condition.
      - action: Ignore
        onExitCodes: {containerName: launch, operator: In, values: [143]}
      # The launch was refused, and would be again.
      - action: FailJob
        onExitCodes: {containerName: launch, operator: In, values: [2]}
  template:
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 1200
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 7070
        runAsGroup: 7070
        fsGroup: 7070
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: launch
          image: coord
          # An evicted launch saves and exits with 0, which would complete the Job. So this shell
          # waits for it, through any further signal, and exits with 143.
          command:
            - sh
            - -c
            - |
              trap 'trap "" TERM; [ -z "$!" ] || kill "$!"; wait; exit 143' TERM
              "$@" &
              wait "$!"
            - sh
          args:
            - coord
            - launch
            - --discover=coord-worker
            - --min_hosts=2
            - --keys=/keys
            - --input_file=/job/corpus/*.txt
            - --output_dir=/job/out
            - --arch=bert_base
            - --train_batch_size=256
            - --num_train_steps=1000000
            - --learning_rate=1e-4
          resources:
            requests: {cpu: "2", memory: 4Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: job, mountPath: /job}
      volumes:
        - name: keys
          secret: {secretName: coord-coordinator-keys, defaultMode: 288} # 0440
        - name: job
          persistentVolumeClaim: {claimName: coord-job}

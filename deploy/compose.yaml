# One machine's GPUs in a container, and a job on them. docs/deploy.md has the commands.
name: coord

x-coord: &coord
  image: coord
  pull_policy: never
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  # Makes the keys once. Each part has a volume, so that a worker never sees the coordinator's.
  keys:
    <<: *coord
    build:
      context: ..
      dockerfile: deploy/Dockerfile
    user: root
    cap_add: [CHOWN]
    network_mode: none
    command:
      - sh
      - -ec
      - |
        test -e /keys/worker/worker.key && exit
        coord keys /tmp/new
        cp -r /tmp/new/coordinator /tmp/new/worker /keys
        chown 7070:7070 /keys/*/*
    volumes:
      - coordinator-keys:/keys/coordinator
      - worker-keys:/keys/worker

  worker:
    <<: *coord
    depends_on:
      keys: {condition: service_completed_successfully}
    restart: on-failure
    stop_grace_period: 20m
    # NCCL passes data between a host's GPUs through shared memory, and pins memory.
    shm_size: 8gb
    ulimits:
      memlock: -1
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    volumes:
      - worker-keys:/keys:ro
      - worker-state:/var/lib/coord

  launch:
    <<: *coord
    depends_on: [worker]
    stop_grace_period: 20m
    command:
      - coord
      - launch
      - --discover=worker
      - --keys=/keys
      - --input_file=/data/sample.txt
      - --output_dir=/job/out
      - --arch=bert_tiny
      - --num_train_steps=200
      - --num_warmup_steps=20
      - --learning_rate=2e-3
    volumes:
      - coordinator-keys:/keys:ro
      - ../samples:/data:ro
      - job:/job

volumes:
  coordinator-keys:
  worker-keys:
  worker-state:
  job:

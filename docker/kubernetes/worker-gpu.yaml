# One model's workers. For another model, copy this file and change the name and the model throughout.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker-gpu
  labels: {role: worker}
spec:  # with no replicas, which are KEDA's to set
  progressDeadlineSeconds: 1800
  selector:
    matchLabels: {role: worker, pool: worker-gpu}
  template:
    metadata:
      labels: {role: worker, pool: worker-gpu}
    spec:
      containers:
        - name: jetfarm
          image: jetfarm-worker-vllm
          args: [worker, --model=Qwen/Qwen3-8B, --engine=vllm, --host=0.0.0.0, --port=8000]
          env:
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: jetfarm, key: hf-token, optional: true}}
          resources:
            requests: {cpu: 4, memory: 24Gi}
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: models, mountPath: /home/jetfarm/.cache}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: models, emptyDir: {}}  # a shared volume would save each new worker its download
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
      tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: worker-gpu}
spec:
  scaleTargetRef: {name: worker-gpu}
  minReplicaCount: 0
  maxReplicaCount: 8
  pollingInterval: 10
  # The gauge already rises fast and falls slowly, so nothing here damps it again.
  cooldownPeriod: 30
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleUp:
          policies: [{type: Pods, value: 1000, periodSeconds: 15}]
        scaleDown: {stabilizationWindowSeconds: 0}
  triggers:
    - type: prometheus
      metricType: AverageValue  # so the replicas are the gauge divided by the threshold
      metadata:
        serverAddress: http://prometheus.jetfarm.svc:9090
        query: max(max_over_time(jetfarm_desired_workers{model="Qwen/Qwen3-8B"}[30s]))
        threshold: "1"
        ignoreNullValues: "false"  # with no gauge the workers stay, where the default would take it for 0

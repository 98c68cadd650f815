# One model's workers. For another model, copy this file and change the name and the model throughout.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: worker-cpu
  labels: {role: worker}
spec:  # with no replicas, which are KEDA's to set
  progressDeadlineSeconds: 1800
  selector:
    matchLabels: {role: worker, pool: worker-cpu}
  template:
    metadata:
      labels: {role: worker, pool: worker-cpu}
    spec:
      containers:
        - name: jetfarm
          image: jetfarm-worker-cpu
          args: [worker, --model=HuggingFaceTB/SmolLM2-135M-Instruct, --threads=4, --host=0.0.0.0, --port=8000]
          env:
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: jetfarm, key: hf-token, optional: true}}
          resources:
            requests: {cpu: 4, memory: 6Gi}
          volumeMounts: [{name: models, mountPath: /home/jetfarm/.cache}]
      volumes:
        - {name: models, emptyDir: {}}  # a shared volume would save each new worker its download
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {name: worker-cpu}
spec:
  scaleTargetRef: {name: worker-cpu}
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
        query: max(max_over_time(jetfarm_desired_workers{model="HuggingFaceTB/SmolLM2-135M-Instruct"}[30s]))
        threshold: "1"
        ignoreNullValues: "false"  # with no gauge the workers stay, where the default would take it for 0

apiVersion: apps/v1
kind: Deployment
metadata:
  name: dispatcher
  labels: {role: dispatcher}
spec:
  replicas: 2
  selector:
    matchLabels: {role: dispatcher}
  template:
    metadata:
      labels: {role: dispatcher}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {role: dispatcher}}
      containers:
        - name: jetfarm
          image: jetfarm-services
          args: [dispatcher, --host=0.0.0.0, --port=8000]
          resources:
            requests: {cpu: 500m, memory: 512Mi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: dispatcher}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {role: dispatcher}

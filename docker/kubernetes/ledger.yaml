apiVersion: apps/v1
kind: Deployment
metadata:
  name: ledger
  labels: {role: ledger}
spec:
  replicas: 2
  selector:
    matchLabels: {role: ledger}
  template:
    metadata:
      labels: {role: ledger}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {role: ledger}}
      initContainers:
        - name: migrate  # of several at once, one does the work
          image: jetfarm-services
          args: [migrate]
          env:
            - name: JETFARM_DB
              valueFrom: {secretKeyRef: {name: jetfarm, key: db}}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
      containers:
        - name: jetfarm
          image: jetfarm-services
          args: [ledger, --host=0.0.0.0, --port=8000]
          env:
            - name: JETFARM_DB
              valueFrom: {secretKeyRef: {name: jetfarm, key: db}}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: ledger}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {role: ledger}

apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
  labels: {role: gateway}
spec:
  replicas: 2
  selector:
    matchLabels: {role: gateway}
  template:
    metadata:
      labels: {role: gateway}
    spec:
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector: {matchLabels: {role: gateway}}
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
          args: [gateway, --host=0.0.0.0, --port=8000, --metrics-host=0.0.0.0, --metrics-port=9100]
          env:
            - name: JETFARM_DB
              valueFrom: {secretKeyRef: {name: jetfarm, key: db}}
          lifecycle:
            # SIGTERM closes its port, and requests keep coming until the Service has dropped it.
            preStop: {exec: {command: [sleep, "5"]}}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: gateway}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {role: gateway}
---
# Put an Ingress that ends TLS in front of this.
apiVersion: v1
kind: Service
metadata: {name: api}
spec:
  selector: {role: gateway}
  ports: [{name: http, port: 80, targetPort: http}]

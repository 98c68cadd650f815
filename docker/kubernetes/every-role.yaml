# What the roles' Deployments have in common. It is merged into each, and goes over what they say.
apiVersion: apps/v1
kind: Deployment
metadata: {name: any}
spec:
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  template:
    spec:
      terminationGracePeriodSeconds: 45  # keep it 15 s above drain_s and any preStop
      automountServiceAccountToken: false
      enableServiceLinks: false
      # So that the role is not PID 1, which loses a SIGTERM that comes before its handler, and must reap vLLM's orphans.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: jetfarm
          ports: [{name: http, containerPort: 8000}]
          env:
            - {name: JETFARM_CONFIG, value: /etc/jetfarm/farm.toml}
            - name: JETFARM_NATS
              valueFrom: {secretKeyRef: {name: jetfarm, key: nats}}
          # Liveness does not follow readiness: a restart mends neither NATS nor the database, nor hastens a download.
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            timeoutSeconds: 10
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: "/readyz?own", port: http}  # a gateway serves the keys it knows without the database
            periodSeconds: 5
            timeoutSeconds: 10
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts: [{name: config, mountPath: /etc/jetfarm, readOnly: true}]
      volumes: [{name: config, configMap: {name: jetfarm}}]

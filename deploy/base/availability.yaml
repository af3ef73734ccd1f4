apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: emeritus
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: emeritus}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: emeritus
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: emeritus}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 70}

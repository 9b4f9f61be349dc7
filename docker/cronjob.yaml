# Nightly retraining on Kubernetes. See docs/deployment.md.
apiVersion: batch/v1
kind: CronJob
metadata: {name: routecast-retrain}
spec:
  schedule: "0 3 * * *"
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 2
      podFailurePolicy:
        rules:
          # Exit status 3 is a rejected candidate, which a retry would not change.
          - {action: FailJob, onExitCodes: {operator: In, values: [3]}}
      template:
        spec:
          restartPolicy: Never
          enableServiceLinks: false
          securityContext: {runAsNonRoot: true, fsGroup: 10001}
          containers:
            - name: retrain
              image: routecast
              # `routecast retrain`, except that "nothing new" exits with status 0.
              command: [retrain-job]
              args: [--config, /fleet/routecast.toml]
              securityContext: {readOnlyRootFilesystem: true}
              volumeMounts:
                - {name: models, mountPath: /models}
                - {name: fleet, mountPath: /fleet, readOnly: true}
                - {name: tmp, mountPath: /tmp}
          volumes:
            - {name: models, persistentVolumeClaim: {claimName: routecast-models}}
            - {name: fleet, persistentVolumeClaim: {claimName: routecast-fleet}}
            - {name: tmp, emptyDir: {}}

# kubectl apply -f cronjob.yaml. Build an image with manyfit installed; keep the flow file and its data on the volume.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: manyfit-retrain
spec:
  schedule: "0 3 * * *"
  timeZone: Etc/UTC # where clocks change, three o'clock can be skipped or come twice
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      activeDeadlineSeconds: 21600 # or one run that hangs would forbid all later ones
      backoffLimit: 1 # an alarm fails the job, and a second try raises it again
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: retrain
              image: manyfit:0.3.0
              command: ["manyfit", "retrain", "/opt/manyfit/flows/shops.toml", "--quiet", "--strict", "--json"]
              resources:
                limits: {cpu: "4", memory: 8Gi} # manyfit sizes its workers to these
              volumeMounts:
                - {name: flows, mountPath: /opt/manyfit/flows}
          volumes:
            - name: flows
              persistentVolumeClaim: {claimName: manyfit-flows}

apiVersion: tutorial.example.com/v1alpha1
kind: CronJob
metadata:
  name: hello
spec:
  schedule: "* * * * *"
  job:
    template:
      spec:
        restartPolicy: Never
        containers:
          - name: main
            image: localhost/python:dev
            command: [python3, -c, print("Hello")]

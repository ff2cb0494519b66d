from cronjob.main import operator

operator.main()

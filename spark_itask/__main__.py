from spark_itask.cli.main import main

raise SystemExit(main())

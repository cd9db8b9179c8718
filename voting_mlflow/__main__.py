from voting_mlflow.cli import main

raise SystemExit(main())

from kvpool_cli.main import main

main()

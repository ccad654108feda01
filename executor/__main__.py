from executor.cli.main import main

main()

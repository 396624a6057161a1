from rangefetch.cli.main import main

main()

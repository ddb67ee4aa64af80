from vnuioa.cli.main import main

main()

from vnuioa.guest.main import main

main()

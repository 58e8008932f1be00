from trtforge import main

main()

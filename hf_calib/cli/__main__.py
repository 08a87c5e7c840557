from hf_calib.cli import main

main()

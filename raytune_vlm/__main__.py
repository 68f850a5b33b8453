from raytune_vlm.cli import main

main()

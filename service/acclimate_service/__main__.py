from acclimate_service.cli import main

main()

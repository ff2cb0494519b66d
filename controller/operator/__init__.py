"""Ships controllers as a program: its flags, its entry point and its manifests."""

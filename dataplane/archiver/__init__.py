"""`sandbox-archiver`: what a helper pod runs to move volumes to and from object storage."""

"""Triton twins of the plain operations. A file here has the name of the file whose operations it repeats."""

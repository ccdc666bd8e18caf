"""`fgrpo export`, which writes a recipe as verl's data and launch script. This package is internal."""

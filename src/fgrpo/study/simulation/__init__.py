"""The paper's categorical experiment, which `fgrpo simulate` runs."""

"""One file for each command. `pipeline` has the steps that several commands share."""

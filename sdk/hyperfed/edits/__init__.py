"""Works out what an edit, a patch or a rerun makes of a stored object. Nothing here does I/O."""

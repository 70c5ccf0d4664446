whelp_backend(reference)

"""What every other folder needs: errors, dtypes, sizes, options, capabilities and files."""

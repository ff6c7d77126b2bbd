"""What netCDF, xarray and AnnData write into HDF5 files and Zarr stores alike."""

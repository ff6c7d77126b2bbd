"""HDF5, and so netCDF-4 and MATLAB 7.3. h5py supplies the metadata, and whatever is unusual."""

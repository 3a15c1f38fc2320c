# Delimited text, Excel, Parquet, LIBSVM or .npz. A null key is detected from the file.
name: file
path: null
labels_path: null # if the labels are in a file of their own
encoding: null
delimiter: null
header: null
skiprows: null
sheet: null
index_base: null

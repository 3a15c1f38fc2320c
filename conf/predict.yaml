run: null # a run directory, its model.safetensors, or a sweep's directory for its best run
input: null
output: null # predictions.csv, unless that exists
keep: null # columns of the input to copy to the output
explain: 0 # how many of each row's largest contributions to add
report: true # for labelled rows, write a validation report beside the output
intervals: false # adds p_<label>_low and p_<label>_high, for a model with standard errors
# How to read the input. A null key is detected from the file.
encoding: null
delimiter: null
header: null
skiprows: null
sheet: null
index_base: null

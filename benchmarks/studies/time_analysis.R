# Times analyze(rows) of analysis.R on rows.csv. result.txt gets the seconds, then the estimates.
settings <- as.numeric(commandArgs(TRUE))
names(settings) <- c("repeat_count", "warm_up_rows", "min_total_seconds", "max_total_seconds")
source("analysis.R")
rows <- read.csv("rows.csv", stringsAsFactors = TRUE, na.strings = "")
invisible(capture.output(analyze(head(rows, settings[["warm_up_rows"]]))))
cat("ready\n")
flush(stdout())

times <- c()
get_limit <- function() {
  settings[[if (length(times) < settings[["repeat_count"]]) "max_total_seconds" else "min_total_seconds"]]
}
while (sum(times) < get_limit()) {
  start <- Sys.time()
  estimates <- analyze(rows)
  times <- c(times, as.numeric(Sys.time() - start, units = "secs"))
  writeLines(sprintf("%.17g", c(min(times), estimates)), "result.txt")
}

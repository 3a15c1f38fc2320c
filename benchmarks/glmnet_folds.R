# One lasso path per fold, the folds shared among the cores as cv.glmnet(parallel = TRUE) does.
# Reads and writes raw float64 files in a directory, and prints the seconds that the fits elapsed.
suppressMessages(library(glmnet))
arguments <- commandArgs(TRUE)
read_doubles <- function(name) {
  path <- file.path(arguments[1], name)
  readBin(path, "double", file.size(path) / 8)
}
y <- read_doubles("y")
X <- matrix(read_doubles("X"), length(y))
fold <- read_doubles("fold")
strengths <- read_doubles("strengths")
glmnet.control(fdev = 0, devmax = 1)

fit_fold <- function(k) {
  fit <- glmnet(X[fold != k, ], y[fold != k], family = "binomial", lambda = strengths,
                standardize = FALSE,
                control = list(thresh = as.numeric(arguments[2]), maxit = 1e7))
  predict(fit, X[fold == k, ])
  rbind(fit$beta, fit$a0)
}
invisible(glmnet(X[, 1:2], y, family = "binomial", nlambda = 3))  # Loads its methods.
elapsed <- system.time(
  paths <- parallel::mclapply(seq_len(as.integer(arguments[3])) - 1, fit_fold,
                              mc.cores = as.integer(arguments[4]))
)
writeBin(unlist(lapply(paths, as.vector)), file.path(arguments[1], "paths"))
cat(elapsed[["elapsed"]])

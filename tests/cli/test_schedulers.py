"""A `torch.optim.lr_scheduler` on the command line."""

import pytest

SETTINGS = "data=iris", "optimizer=sgd", "optimizer.lr=0.1", "optimizer.tol=0", "batch.size=16"
TARGET = "optimizer.schedule._target_=torch.optim.lr_scheduler."


def test_a_scheduler_equals_the_named_schedule(shell):
    scheduler = f"{TARGET}CosineAnnealingLR", "optimizer.schedule.T_max=6"
    actual = shell.train(*SETTINGS, *scheduler, "trainer.epochs=6")
    expected = shell.train(*SETTINGS, "optimizer.schedule=cosine", "trainer.epochs=6")
    assert actual.metrics["train"]["log_loss"] == pytest.approx(
        expected.metrics["train"]["log_loss"], rel=1e-9
    )


def test_a_scheduler_with_state_resumes_exactly(shell):
    keys = "optimizer.schedule.patience=1", "optimizer.schedule.threshold=0.2"
    arguments = *SETTINGS, "optimizer.momentum=0.5", f"{TARGET}ReduceLROnPlateau", *keys
    expected = shell.train(*arguments, "trainer.epochs=10")
    resumed = shell.train(*arguments, "trainer.epochs=5")
    shell.train(f"trainer.resume={resumed.directory}", "trainer.epochs=10")
    assert resumed.read_rows("coefficients.csv") == expected.read_rows("coefficients.csv")


def test_a_missing_argument_is_named(shell):
    assert "step_size" in shell.expect_error("train", *SETTINGS, f"{TARGET}StepLR")

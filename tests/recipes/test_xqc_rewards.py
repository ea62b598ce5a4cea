"""The ``xqc`` recipe divides its sampled rewards by a running scale."""

import rlloss
from rlloss.cli import main
from tests.compatibility.runs import tiny_run


def test_the_diagnostics_see_the_rewards_that_were_trained_on(tmp_path, monkeypatch):
    trained, agrees, many, diagnostics = [], [], rlloss.Update.many, rlloss.XQCLoss.diagnostics

    def noting(update, batches):
        trained.append(batches[-1]["next", "reward"].clone())
        return many(update, batches)

    def comparing(loss, batch):
        agrees.append(batch["next", "reward"].equal(trained[-1]))
        return diagnostics(loss, batch)

    monkeypatch.setattr(rlloss.Update, "many", noting)
    monkeypatch.setattr(rlloss.XQCLoss, "diagnostics", comparing)
    assert main(tiny_run("xqc", tmp_path)) == 0
    assert agrees and all(agrees)

"""shardscan: scores every row of an image and caption data set, and flags the defective ones."""

from importlib import import_module
from typing import TYPE_CHECKING

from scanner.errors import RefusedError, ShardscanError, StoppedError, StorageError
from scanner.utils.version import __version__ as __version__

if TYPE_CHECKING:
    from scanner.analysis.diff.command import DiffSummary, diff
    from scanner.analysis.gallery.command import GallerySummary, gallery
    from scanner.analysis.preview import PreviewSummary, preview
    from scanner.analysis.query import query
    from scanner.analysis.report.command import ReportSummary, report
    from scanner.analysis.similar.command import similar
    from scanner.analysis.wclip.inspect import InspectSummary, inspect
    from scanner.analysis.wclip.slerp import SlerpSummary, slerp
    from scanner.models.download import download
    from scanner.pipeline.curation.cluster_command import ClusterSummary, cluster
    from scanner.pipeline.curation.review_command import ReviewSummary, review
    from scanner.pipeline.curation.score_command import ScoreSummary, score
    from scanner.pipeline.export.command import ExportSummary, export
    from scanner.pipeline.fit import FitSummary, fit
    from scanner.pipeline.scan import ScanSummary, scan
    from scanner.scorers.base import Scorer, ScorerModel
    from scanner.scorers.batch import ScorerBatch
    from scanner.scorers.output_columns import OutputColumn
    from scanner.workflows.demo import demo
    from scanner.workflows.nightly import NightlySummary, nightly
else:

    def __getattr__(name: str) -> object:
        """Import a command's module on first use, so that `import scanner` stays fast."""
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULE_BY_NAME[name]), name)

    def __dir__() -> list[str]:
        return __all__


_MODULE_BY_NAME = {
    "ClusterSummary": "scanner.pipeline.curation.cluster_command",
    "DiffSummary": "scanner.analysis.diff.command",
    "ExportSummary": "scanner.pipeline.export.command",
    "FitSummary": "scanner.pipeline.fit",
    "GallerySummary": "scanner.analysis.gallery.command",
    "InspectSummary": "scanner.analysis.wclip.inspect",
    "NightlySummary": "scanner.workflows.nightly",
    "OutputColumn": "scanner.scorers.output_columns",
    "PreviewSummary": "scanner.analysis.preview",
    "ReportSummary": "scanner.analysis.report.command",
    "ReviewSummary": "scanner.pipeline.curation.review_command",
    "ScanSummary": "scanner.pipeline.scan",
    "ScoreSummary": "scanner.pipeline.curation.score_command",
    "Scorer": "scanner.scorers.base",
    "ScorerBatch": "scanner.scorers.batch",
    "ScorerModel": "scanner.scorers.base",
    "SlerpSummary": "scanner.analysis.wclip.slerp",
    "cluster": "scanner.pipeline.curation.cluster_command",
    "demo": "scanner.workflows.demo",
    "diff": "scanner.analysis.diff.command",
    "download": "scanner.models.download",
    "export": "scanner.pipeline.export.command",
    "fit": "scanner.pipeline.fit",
    "gallery": "scanner.analysis.gallery.command",
    "inspect": "scanner.analysis.wclip.inspect",
    "nightly": "scanner.workflows.nightly",
    "preview": "scanner.analysis.preview",
    "query": "scanner.analysis.query",
    "report": "scanner.analysis.report.command",
    "review": "scanner.pipeline.curation.review_command",
    "scan": "scanner.pipeline.scan",
    "score": "scanner.pipeline.curation.score_command",
    "similar": "scanner.analysis.similar.command",
    "slerp": "scanner.analysis.wclip.slerp",
}
__all__ = [
    "ClusterSummary",
    "DiffSummary",
    "ExportSummary",
    "FitSummary",
    "GallerySummary",
    "InspectSummary",
    "NightlySummary",
    "OutputColumn",
    "PreviewSummary",
    "RefusedError",
    "ReportSummary",
    "ReviewSummary",
    "ScanSummary",
    "ScoreSummary",
    "Scorer",
    "ScorerBatch",
    "ScorerModel",
    "ShardscanError",
    "SlerpSummary",
    "StoppedError",
    "StorageError",
    "cluster",
    "demo",
    "diff",
    "download",
    "export",
    "fit",
    "gallery",
    "inspect",
    "nightly",
    "preview",
    "query",
    "report",
    "review",
    "scan",
    "score",
    "similar",
    "slerp",
]

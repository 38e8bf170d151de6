"""The few kinds of panel and variable that the dashboards are made of."""

import itertools
from collections.abc import Mapping, Sequence

from grafana_foundation_sdk.builders import barchart, bargauge, common, dashboard, prometheus, stat, table, timeseries
from grafana_foundation_sdk.cog.builder import Builder
from grafana_foundation_sdk.models import common as style
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat

Panel = Builder[model.Panel]
Colours = Sequence[tuple[float | None, str]]  # each from that value up

SOURCE = style.DataSourceRef(type_val="prometheus", uid="${datasource}")
PLAIN: Colours = [(None, "blue")]
FULLNESS: Colours = [(None, "green"), (0.85, "orange"), (0.95, "red")]
TRAINING: Colours = [(None, "red"), (0.8, "orange"), (0.95, "green")]


def _query(expression: str, legend: str = "", name: str = "A") -> prometheus.Dataquery:
    return prometheus.Dataquery().datasource(SOURCE).ref_id(name).expr(expression).legend_format(legend)


def _rows(expression: str) -> prometheus.Dataquery:
    return _query(expression).instant().format(PromQueryFormat.TABLE)


def _thresholds(colours: Colours) -> dashboard.ThresholdsConfig:
    steps = [model.Threshold(value, colour) for value, colour in colours]
    return dashboard.ThresholdsConfig().mode(model.ThresholdsMode.ABSOLUTE).steps(steps)


def _latest() -> common.ReduceDataOptions:
    return common.ReduceDataOptions().calcs(["lastNotNull"])


def _legend() -> common.VizLegendOptions:
    return common.VizLegendOptions().show_legend(True).placement(style.LegendPlacement.BOTTOM)


def _tooltip() -> common.VizTooltipOptions:
    return common.VizTooltipOptions().mode(style.TooltipDisplayMode.MULTI).sort(style.SortOrder.DESCENDING)


def _matrix(row: str, column: str, value: str) -> model.DataTransformerConfig:
    """Grafana names the first column of the result ROW\\COLUMN."""
    options = {"rowField": row, "columnField": column, "valueField": value, "emptyValue": "null"}
    return model.DataTransformerConfig("groupingToMatrix", options=options)


def _sorted_by(field: str) -> model.DataTransformerConfig:
    return model.DataTransformerConfig("sortBy", options={"sort": [{"field": field}]})


def number(expression: str, unit: str, legend: str = "", colours: Colours = PLAIN) -> stat.Panel:
    """One figure for each series, with its name if there is a legend."""
    return (
        stat.Panel()
        .with_target(_query(expression, legend).instant())
        .unit(unit)
        .thresholds(_thresholds(colours))
        .reduce_options(_latest())
        .text_mode(style.BigValueTextMode.VALUE_AND_NAME if legend else style.BigValueTextMode.VALUE)
        .graph_mode(style.BigValueGraphMode.NONE)
        .wide_layout(False)
        .height(4)
    )


def bars(expression: str, unit: str, legend: str, colours: Colours = PLAIN) -> bargauge.Panel:
    """A bar for each series' present value."""
    return (
        bargauge.Panel()
        .with_target(_query(expression, legend).instant())
        .unit(unit)
        .min(0)
        # Grafana leaves a lone bar unnamed unless the field has a display name.
        .display_name(legend.replace("{{", "${__field.labels.").replace("}}", "}"))
        .thresholds(_thresholds(colours))
        .reduce_options(_latest())
        .orientation(style.VizOrientation.HORIZONTAL)
        .display_mode(style.BarGaugeDisplayMode.BASIC)
    )


def lines(by_legend: Mapping[str, str], unit: str, *, from_zero: bool = True) -> timeseries.Panel:
    panel = timeseries.Panel().unit(unit).legend(_legend()).tooltip(_tooltip()).fill_opacity(8)
    if from_zero:
        panel.min(0)
    for name, (legend, expression) in zip("ABCD", by_legend.items(), strict=False):
        panel.with_target(_query(expression, legend, name).range())
    return panel


def stacks(expression: str, unit: str, bar: str, part: str, colours: Mapping[str, str]) -> barchart.Panel:
    """A bar for each value of the label `bar`, divided by the label `part`."""
    panel = (
        barchart.Panel()
        .with_target(_rows(expression))
        .transformations([_matrix(bar, part, "Value"), _sorted_by(f"{bar}\\{part}")])
        .unit(unit)
        .orientation(style.VizOrientation.HORIZONTAL)
        .stacking(style.StackingMode.NORMAL)
        .legend(_legend())
        .tooltip(_tooltip())
    )
    for name, colour in colours.items():
        panel.override_by_name(name, [model.DynamicConfigValue("color", {"mode": "fixed", "fixedColor": colour})])
    return panel


def grid(expression: str, row: str, column: str, cell: str, colours: Mapping[str, str]) -> table.Panel:
    """A table of the label `cell`, by two other labels."""
    coloured = {text: model.ValueMappingResult(color=colour) for text, colour in colours.items()}
    return (
        table.Panel()
        .with_target(_rows(expression))
        .transformations([_sorted_by(column), _matrix(row, column, cell), _sorted_by(f"{row}\\{column}")])
        .mappings([model.ValueMap(options=coloured)])
        .thresholds(_thresholds([(None, "text")]))
        .cell_options(style.TableColorTextCellOptions())
        .min_width(80)
    )


def choice(name: str, query: str, *, many: bool) -> dashboard.QueryVariable:
    variable = (
        dashboard.QueryVariable(name)
        .label(name.capitalize())
        .datasource(SOURCE)
        .query(query)
        .refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED)
        .sort(model.VariableSort.ALPHABETICAL_ASC)
    )
    if many:
        everything = model.VariableOption(selected=True, text="All", value="$__all")
        variable.multi(True).include_all(True).all_value(".*").current(everything)
    return variable


class DashboardBuilder:
    """A dashboard that fills from left to right, 24 columns to the line."""

    def __init__(self, uid: str, title: str, *variables: dashboard.QueryVariable) -> None:
        self._ids = itertools.count(1)
        others = dashboard.DashboardLink("gradkeel").type(model.DashboardLinkType.DASHBOARDS).tags(["gradkeel"])
        self.dashboard = (
            dashboard.Dashboard(title)
            .uid(uid)
            .tags(["gradkeel"])
            .link(others.keep_time(True))
            .time("now-1h", "now")
            .refresh("30s")
            .tooltip(model.DashboardCursorSync.CROSSHAIR)
            .variables([dashboard.DatasourceVariable("datasource").label("Data source").type("prometheus"), *variables])
        )

    def section(self, title: str) -> None:
        self.dashboard.with_row(dashboard.Row(title).id(next(self._ids)))

    def add(self, title: str, description: str, panel: Panel, width: int) -> None:
        built = panel.build()
        built.id_val, built.title, built.description, built.datasource = next(self._ids), title, description, SOURCE
        built.grid_pos = model.GridPos(h=built.grid_pos.h if built.grid_pos else 8, w=width)
        self.dashboard.with_panel(panel)

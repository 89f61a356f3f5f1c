//! `edgetrust evaluate`.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use rayon::prelude::*;
use serde::Serialize;
use strum::VariantArray;

use super::args::{EvaluateArgs, GlobalArgs};
use super::{create_progress_bar, load_config, print_result, tables};
use crate::check::CheckId;
use crate::config::Config;
use crate::engine::Engine;
use crate::simulate::{
    self, Hostility, Plan, ProviderExperiment, RatingAttack, Scenario, Score, SelectionCounts,
};

/// The headings of the columns that [`format_plan`] fills.
const PLAN_HEADINGS: [&str; 3] = ["SCENARIO", "DEVICES", "SHARE"];
const SERVICE_RATES: [f64; 2] = [0.3, 0.6];

#[derive(Serialize)]
struct Evaluation {
    scenarios: Vec<ScenarioRow>,
    ratings: Vec<RatingsRow>,
}

#[derive(Serialize)]
struct ScenarioRow {
    scenario: Scenario,
    devices: u32,
    attackers_percent: f64,
    #[serde(flatten)]
    figures: Figures,
    plain_rule: Option<Figures>,
    /// With every quarantine as long as the first.
    fixed_terms: Option<Figures>,
    without: BTreeMap<CheckId, Figures>,
}

#[derive(Serialize)]
struct Figures {
    #[serde(flatten)]
    score: Score,
    share_caught: Option<f64>,
    wrong_per_1000_device_days: f64,
    wrong_restrictions_per_1000_device_days: f64,
    alerts_per_device_day: f64,
    median_delay_seconds: Option<f32>,
    median_delay_readings: Option<f32>,
    #[serde(rename = "longest_delay_seconds")]
    max_delay_seconds: Option<f32>,
}

#[derive(Serialize)]
struct RatingsRow {
    #[serde(flatten)]
    experiment: ProviderExperiment,
    robit: Rates,
    beta: Rates,
}

#[derive(Serialize)]
struct Rates {
    success: Option<f64>,
    failure: Option<f64>,
    bypass: Option<f64>,
    errors: f64,
}

pub fn run(args: &EvaluateArgs, global: &GlobalArgs) -> Result<()> {
    let config = load_config::load_offline_config(global)?;
    let plans = build_plans(args)?;
    let experiments = if args.scenarios.is_empty() {
        build_experiments()
    } else {
        Vec::new()
    };
    let bar = create_progress_bar(plans.len() as u64, "{wide_bar} {pos}/{len} scenarios");
    let evaluate_with_progress = |plan| {
        let row = evaluate_plan(plan, &config, args);
        bar.inc(1);
        row
    };
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(config.threads)
        .build()?;
    let evaluation = pool.install(|| Evaluation {
        scenarios: plans.par_iter().map(evaluate_with_progress).collect(),
        ratings: experiments
            .par_iter()
            .map(|experiment| run_experiment(*experiment, args.simulation.seed))
            .collect(),
    });
    drop(bar);
    print_result(global.format, &evaluation, |output| {
        write_scenarios(output, &evaluation.scenarios)?;
        write_ablations(output, &evaluation.scenarios)?;
        write_ratings(output, &evaluation.ratings)
    })
}

/// Returns a plan for each combination of scenario, device count and attacker share.
fn build_plans(args: &EvaluateArgs) -> Result<Vec<Plan>> {
    let base_plan = super::simulate::build_base_plan(&args.simulation)?;
    let mut scenarios = args.scenarios.clone();
    if scenarios.is_empty() {
        scenarios.extend(
            Scenario::VARIANTS
                .iter()
                .filter(|scenario| scenario.is_evaluated()),
        );
    }
    let mut plans = Vec::new();
    for scenario in scenarios {
        for &devices in &args.devices {
            plans.extend(args.attackers.iter().map(|percent| Plan {
                scenario,
                devices,
                attackers: percent / 100.0,
                ..base_plan.clone()
            }));
        }
    }
    Ok(plans)
}

fn evaluate_plan(plan: &Plan, config: &Config, args: &EvaluateArgs) -> ScenarioRow {
    let measure_with = |change_config: &dyn Fn(&mut Config)| {
        let mut config = config.clone();
        change_config(&mut config);
        measure_plan(plan, &config, args.runs)
    };
    let mut row = ScenarioRow {
        scenario: plan.scenario,
        devices: plan.devices,
        attackers_percent: 100.0 * plan.attackers,
        figures: measure_plan(plan, config, args.runs),
        plain_rule: None,
        fixed_terms: None,
        without: BTreeMap::new(),
    };
    if plan.scenario == Scenario::OnOff {
        let first_term = config.quarantine.first_term;
        row.fixed_terms = Some(measure_with(&|config| {
            config.quarantine.max_term = first_term
        }));
    }
    if !args.quick {
        row.plain_rule = Some(measure_with(&|config| config.trust.require_harm = false));
        for &check in CheckId::VARIANTS {
            let figures = measure_with(&|config| config.trust.disabled_checks.push(check));
            row.without.insert(check, figures);
        }
    }
    row
}

fn measure_plan(plan: &Plan, config: &Config, run_count: u64) -> Figures {
    let config = &plan.link.adapt_config(config);
    let score_run = |seed_offset| {
        let mut plan = plan.clone();
        plan.seed = plan.seed.wrapping_add(seed_offset);
        let mut simulation = plan.build();
        let mut engine = Engine::new(config.clone(), None);
        let events = simulate::run_simulation(&mut simulation, &mut engine);
        Score::of(&simulation, &events)
    };
    // Merging in order keeps floating-point sums independent of the thread count.
    let scores: Vec<Score> = (0..run_count).into_par_iter().map(score_run).collect();
    let score = scores.into_iter().fold(Score::default(), Score::merge);
    let median_delay = score.get_median_delay();
    Figures {
        share_caught: score.get_detection_rate(),
        wrong_per_1000_device_days: 1000.0 * score.wrong_quarantines as f64 / score.device_days,
        wrong_restrictions_per_1000_device_days: 1000.0 * score.wrong_restrictions as f64
            / score.device_days,
        alerts_per_device_day: score.false_alerts as f64 / score.device_days,
        median_delay_seconds: median_delay,
        median_delay_readings: median_delay
            .map(|seconds| seconds / plan.get_interval().as_secs_f32()),
        max_delay_seconds: score.get_max_delay(),
        score,
    }
}

fn build_experiments() -> Vec<ProviderExperiment> {
    let mut experiments = Vec::new();
    for (depends_on_context, hostilities) in
        [(true, Hostility::VARIANTS), (false, &[Hostility::Medium])]
    {
        for service_rate in SERVICE_RATES {
            for &deceit in RatingAttack::VARIANTS {
                experiments.extend(hostilities.iter().map(|&hostility| ProviderExperiment {
                    service_rate,
                    depends_on_context,
                    hostility,
                    deceit,
                }));
            }
        }
    }
    experiments
}

fn run_experiment(experiment: ProviderExperiment, seed: u64) -> RatingsRow {
    let compute_rates = |counts: SelectionCounts| Rates {
        success: counts.get_success_rate(),
        failure: counts.get_success_rate().map(|rate| 1.0 - rate),
        bypass: counts.get_bypass_rate(),
        errors: counts.get_error_rate(),
    };
    let (robit, beta) = experiment.run(seed);
    RatingsRow {
        experiment,
        robit: compute_rates(robit),
        beta: compute_rates(beta),
    }
}

fn format_percent(share: Option<f64>) -> String {
    share.map_or("-".into(), |share| format!("{:.1}%", 100.0 * share))
}

fn format_plan(row: &ScenarioRow) -> Vec<String> {
    vec![
        row.scenario.to_string(),
        row.devices.to_string(),
        format!("{}%", row.attackers_percent),
    ]
}

fn write_scenarios(output: &mut dyn Write, scenarios: &[ScenarioRow]) -> Result<()> {
    let format_delay = |delay: Option<f32>| delay.map_or("-".into(), |delay| format!("{delay:.1}"));
    let format_wrong = |figures: &Figures| format!("{:.0}", figures.wrong_per_1000_device_days);
    let rows = scenarios.iter().map(|row| {
        let figures = &row.figures;
        let plain_rule = row.plain_rule.as_ref();
        let mut cells = format_plan(row);
        cells.extend([
            figures.score.cases.to_string(),
            format_percent(figures.share_caught),
            format_delay(figures.median_delay_seconds),
            format_delay(figures.median_delay_readings),
            format_wrong(figures),
            format!("{:.0}", figures.wrong_restrictions_per_1000_device_days),
            format!("{:.3}", figures.alerts_per_device_day),
            format_percent(plain_rule.and_then(|figures| figures.share_caught)),
            plain_rule.map_or("-".into(), format_wrong),
        ]);
        cells
    });
    let mut headings = PLAN_HEADINGS.to_vec();
    headings.extend([
        "CASES", "CAUGHT", "DELAY S", "READINGS", "WRONG", "WRONG R", "ALERTS",
    ]);
    headings.extend(["PLAIN CAUGHT", "PLAIN WRONG"]);
    tables::write_table(output, &headings, rows)?;
    writeln!(
        output,
        "\nDelays are medians. WRONG and WRONG R are wrong quarantines and wrong restrictions per 1,000 device-days. ALERTS is false alerts per device-day."
    )?;
    for row in scenarios {
        if let Some(fixed) = &row.fixed_terms {
            let ratio = row.figures.score.attack_seconds / fixed.score.attack_seconds;
            let percent = format_percent(Some(ratio));
            writeln!(
                output,
                "An on-off attacker gets {percent} of the attack time that fixed terms give it."
            )?;
        }
    }
    Ok(())
}

fn write_ablations(output: &mut dyn Write, scenarios: &[ScenarioRow]) -> Result<()> {
    let mut rows = Vec::new();
    for row in scenarios {
        let ablations = row.without.values();
        if ablations
            .clone()
            .any(|figures| figures.score.caught != row.figures.score.caught)
        {
            let mut cells = format_plan(row);
            cells.extend(ablations.map(|figures| format_percent(figures.share_caught)));
            rows.push(cells);
        }
    }
    if rows.is_empty() {
        return Ok(());
    }
    writeln!(
        output,
        "\nThe share caught with each check left out, where that changes anything:"
    )?;
    let mut headings = PLAN_HEADINGS.to_vec();
    headings.extend(CheckId::VARIANTS.iter().map(<&str>::from));
    tables::write_table(output, &headings, rows.into_iter())
}

fn write_ratings(output: &mut dyn Write, ratings: &[RatingsRow]) -> Result<()> {
    if ratings.is_empty() {
        return Ok(());
    }
    writeln!(
        output,
        "\nChoosing providers by ratings, a fifth of whose reporters lie (robit / Beta reputation):"
    )?;
    let rows = ratings.iter().map(|row| {
        let experiment = &row.experiment;
        let format_pair = |get_rate: fn(&Rates) -> Option<f64>| {
            format!(
                "{} / {}",
                format_percent(get_rate(&row.robit)),
                format_percent(get_rate(&row.beta))
            )
        };
        let context = if experiment.depends_on_context {
            "matters"
        } else {
            "does not"
        };
        vec![
            context.into(),
            format_percent(Some(experiment.service_rate)),
            experiment.deceit.to_string(),
            experiment.hostility.to_string(),
            format_pair(|rates| rates.success),
            format_pair(|rates| rates.failure),
            format_pair(|rates| rates.bypass),
            format_pair(|rates| Some(rates.errors)),
        ]
    });
    let headings = [
        "CONTEXT",
        "SERVED",
        "DECEIT",
        "HOSTILITY",
        "SUCCESS",
        "FAILURE",
        "BYPASS",
        "ERRORS",
    ];
    tables::write_table(output, &headings, rows)
}

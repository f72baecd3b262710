// Shows the current exam beside a prior in NiiVue. The node serves both on one grid, with intensities from 0 to 1000.
"use strict";

(async () => {
  const { Niivue, NVImage, SLICE_TYPE, DRAG_MODE } = niivue;
  const LAYOUTS = {
    all: [
      { sliceType: SLICE_TYPE.AXIAL, position: [0, 0.04, 1, 0.62] },
      { sliceType: SLICE_TYPE.CORONAL, position: [0, 0.67, 0.46, 0.33] },
      { sliceType: SLICE_TYPE.SAGITTAL, position: [0.46, 0.67, 0.54, 0.33] },
    ],
    axial: [{ sliceType: SLICE_TYPE.AXIAL, position: [0, 0.04, 1, 0.96] }],
    coronal: [{ sliceType: SLICE_TYPE.CORONAL, position: [0, 0.04, 1, 0.96] }],
    sagittal: [{ sliceType: SLICE_TYPE.SAGITTAL, position: [0, 0.04, 1, 0.96] }],
  };
  const root = document.getElementById("viewer");
  const priorMenu = document.getElementById("prior");
  const state = { sequence: null, plane: "all", overlay: true, proposal: null, lesionIndex: -1, windows: {} };
  const imageCache = new Map();
  let exam = null;
  let renderQueue = Promise.resolve();

  async function createViewport(id) {
    const viewport = new Niivue({
      isRadiologicalConvention: true, sagittalNoseLeft: true, showAllOrientationMarkers: true, fontMinPx: 13,
      fontSizeScaling: 0, crosshairWidth: 0,
      fontColor: [0.9, 0.9, 0.9, 1], showLegend: false, dragAndDropEnabled: false, loadingText: "Loading",
      logLevel: "error", viewModeHotKey: "", clipPlaneHotKey: "", cycleClipPlaneHotKey: "",
      mouseEventConfig: {
        leftButton: { primary: DRAG_MODE.crosshair, withShift: DRAG_MODE.pan, withCtrl: DRAG_MODE.slicer3D },
        rightButton: DRAG_MODE.windowing,
        centerButton: DRAG_MODE.pan,
      },
    });
    await viewport.attachToCanvas(document.getElementById(id), false);
    viewport.canvas.addEventListener("pointerup", (event) => event.button === 2 && syncWindowLevel(viewport));
    // NiiVue synchronises the second viewport only from the focused viewport.
    viewport.canvas.addEventListener("wheel", () => viewport.canvas.focus(), { capture: true, passive: true });
    return viewport;
  }

  function syncWindowLevel({ volumes: [image] }) {
    if (image) updateState({ windows: { ...state.windows, [state.sequence]: [image.cal_min, image.cal_max] } });
  }

  function loadImage(url, isLabels) {
    const loading = imageCache.get(url) ?? NVImage.loadFromUrl({ url, name: url.split("?")[0].split("/").pop() });
    imageCache.set(url, loading);
    loading.catch(() => imageCache.delete(url));
    return loading.then((image) => {
      if (isLabels && !image.colormapLabel) {
        const colours = [[0, 0, 0], ...Object.values(exam.colours)];
        const [R, G, B] = [0, 1, 2].map((channel) => colours.map((colour) => colour[channel]));
        const I = [0, ...Object.keys(exam.colours).map(Number)];
        image.hdr.intent_code = 1002; // NIFTI_INTENT_LABEL, for which NiiVue draws outlines
        image.setColormapLabel({ R, G, B, I, A: I.map((label) => (label ? 255 : 0)), labels: I.map(String) });
      }
      return image;
    });
  }

  // The caption is set together with the image, so that an image never has another image's caption.
  async function showImages(viewport, caption, imageUrl, labelsUrl) {
    const setCaption = (text, isShown) => {
      viewport.canvas.previousElementSibling.textContent = text;
      viewport.canvas.style.visibility = isShown ? "" : "hidden";
    };
    const [image, labels] = await Promise.all([loadImage(imageUrl), loadImage(labelsUrl, true)]).catch((error) => {
      setCaption("Not loaded", false);
      throw error;
    });
    setCaption(caption, true);
    [image.cal_min, image.cal_max] = state.windows[state.sequence] ?? [0, 1000];
    labels.opacity = state.overlay ? 0.14 : 0;
    viewport.opts.atlasOutline = state.overlay ? 1 : 0;
    viewport.volumes = [image, labels];
    [viewport.back, viewport.overlays] = [image, [labels]];
    viewport.setCustomLayout(LAYOUTS[state.plane]);
    viewport.updateGLVolume();
  }

  // Return the current sequence if it is in `available`, or else the most similar sequence.
  function selectSequence(available) {
    const similar = { flair: "t2", t2: "flair" }[state.sequence];
    return [state.sequence, similar, "t1c", ...available].find((sequence) => available.includes(sequence));
  }

  async function renderViewports() {
    const filesUrl = `/api/results/${exam.result}/files`;
    const proposalUrl = state.proposal && `/api/proposals/${state.proposal}/labels.nii.gz`;
    const priorExam = exam.priors.find((item) => item.exam === Number(priorMenu.value));
    const pressed = { sequence: state.sequence, plane: state.plane, proposal: state.proposal, overlay: state.overlay && "on" };
    for (const [key, value] of Object.entries(pressed)) {
      document.querySelectorAll(`[data-${key}]`).forEach((button) => button.setAttribute("aria-pressed", button.dataset[key] === value));
    }
    const wasHidden = prior.canvas.parentElement.hidden;
    prior.canvas.parentElement.hidden = !priorExam;
    if (wasHidden === Boolean(priorExam)) [prior, current].forEach((viewport) => viewport.resizeListener());
    const caption = `${exam.date}, ${proposalUrl ? "proposed mask" : "current"}`;
    await showImages(current, caption, `${filesUrl}/aligned-${state.sequence}.nii.gz`, proposalUrl || `${filesUrl}/aligned-labels.nii.gz`);
    if (!priorExam) return;
    const getAlignedUrl = (name) => `/api/exams/${exam.exam}/aligned/${priorExam.exam}/${name}.nii?v=${exam.result}-${priorExam.result}`;
    prior.scene.crosshairPos = [...current.scene.crosshairPos];
    const sequence = selectSequence(priorExam.sequences);
    const note = sequence === state.sequence ? "" : `, ${exam.sequence_names[sequence]} (it has no ${exam.sequence_names[state.sequence]})`;
    await showImages(prior, `${priorExam.date}, aligned${note}`, getAlignedUrl(sequence), getAlignedUrl("labels"));
  }

  function updateState(values) {
    Object.assign(state, values);
    root.dataset.ready = "false";
    const rendering = renderQueue.then(renderViewports).catch(() => showMessage("An image could not be loaded."));
    rendering.then(() => renderQueue === rendering && (root.dataset.ready = "true"));
    return (renderQueue = rendering);
  }

  function moveCrosshair(fractions) {
    for (const viewport of [current, prior].filter(({ volumes }) => volumes.length)) {
      viewport.scene.crosshairPos = fractions.map((value) => Math.min(Math.max(value, 0), 1));
      viewport.drawScene();
    }
  }

  const jumpToPosition = ([left, posterior, superior]) => moveCrosshair([...current.mm2frac([-left, -posterior, superior], 0, true)]);

  function stepSlices(slices) {
    const axis = { sagittal: 0, coronal: 1 }[state.plane] ?? 2;
    const position = [...current.scene.crosshairPos];
    position[axis] += slices / current.back.dimsRAS[axis + 1];
    moveCrosshair(position);
  }

  // htmx replaces the panel whenever the exam changes. Its data-viewer attribute describes the images to show.
  function readPanel() {
    const { viewer } = document.getElementById("exam-result").dataset;
    const [previousExam, selectedPrior] = [exam, priorMenu.value];
    exam = JSON.parse(viewer);
    const options = exam.priors.map((item) => new Option(`Beside ${item.date}`, item.exam));
    priorMenu.replaceChildren(...options, new Option("No prior", ""));
    if (previousExam?.priors.length && [...priorMenu.options].some(({ value }) => value === selectedPrior)) priorMenu.value = selectedPrior;
    priorMenu.hidden = !options.length;
    const proposalButton = document.querySelector(`[data-proposal="${state.proposal}"]`);
    return updateState({ sequence: selectSequence(exam.sequences), proposal: proposalButton ? state.proposal : null });
  }

  let current, prior;
  try {
    [current, prior] = [await createViewport("current-canvas"), await createViewport("prior-canvas")];
  } catch {
    return showMessage("The viewer needs WebGL 2, which this browser does not offer. The summary page shows the key slices.");
  }
  current.broadcastTo([prior], { "2d": true, "3d": false });
  prior.broadcastTo([current], { "2d": true, "3d": false });
  root.screens = { current, prior };
  await readPanel();
  if (exam.start_lps) jumpToPosition(exam.start_lps);

  document.addEventListener("htmx:afterSwap", readPanel);
  priorMenu.addEventListener("change", () => updateState({}));
  document.addEventListener("click", ({ target }) => {
    const { sequence, plane, overlay, reset, proposal, jump } = target.closest("button")?.dataset ?? {};
    if (sequence) updateState({ sequence });
    if (plane) updateState({ plane });
    if (overlay) updateState({ overlay: !state.overlay });
    if (proposal) updateState({ proposal: state.proposal === proposal ? null : proposal });
    if (jump) jumpToPosition(JSON.parse(jump));
    if (reset) {
      [current, prior].forEach((viewport) => (viewport.scene.pan2Dxyzmm = [0, 0, 0, 1]));
      updateState({ windows: {} });
    }
  });
  document.addEventListener("keydown", (event) => {
    if (event.target.closest("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
    const slices = { ArrowUp: 1, ArrowDown: -1, PageUp: 10, PageDown: -10 }[event.key];
    const lesions = document.querySelectorAll("[data-jump]");
    const button = event.key === "n" ? lesions[++state.lesionIndex % lesions.length] : root.querySelector(`[data-key="${CSS.escape(event.key)}"]`);
    if (!slices && !button) return;
    event.preventDefault();
    event.stopPropagation(); // bypasses NiiVue's key bindings
    if (slices) stepSlices(slices);
    else button.click();
  }, true);
})();
